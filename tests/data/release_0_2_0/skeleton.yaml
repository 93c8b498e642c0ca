version: 1
joints: [head, left_paw, right_paw, chest]
limbs:
- [head, chest]
- [chest, left_paw]
- [chest, right_paw]
mirror:
- [left_paw, right_paw]
midpoints:
  chest: [left_paw, right_paw]
upper: [head, chest]
lower: [left_paw, right_paw]
sigmas:
  head: 0.05
  left_paw: 0.1
  right_paw: 0.1
