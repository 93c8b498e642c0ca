version: 1
joints: [head, left_paw, right_paw, chest]
limbs:
- [head, chest]
- [chest, left_paw]
- [chest, right_paw]
midpoints:
  chest: [left_paw, right_paw]
