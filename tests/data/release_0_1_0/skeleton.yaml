joints: [head, left_paw, right_paw, chest]
midpoints: {chest: [left_paw, right_paw]}
limbs: [[head, chest], [chest, left_paw], [chest, right_paw]]
