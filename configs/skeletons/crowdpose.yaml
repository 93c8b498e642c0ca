# An example of a skeleton file, with CrowdPose's joints. CrowdPose itself needs no file, since
# its joints are recognised by their names.
joints: [left_shoulder, right_shoulder, left_elbow, right_elbow, left_wrist, right_wrist,
         left_hip, right_hip, left_knee, right_knee, left_ankle, right_ankle, head, neck]
limbs:
  - [neck, head]
  - [neck, left_shoulder]
  - [left_shoulder, left_elbow]
  - [left_elbow, left_wrist]
  - [neck, right_shoulder]
  - [right_shoulder, right_elbow]
  - [right_elbow, right_wrist]
  - [neck, left_hip]
  - [left_hip, left_knee]
  - [left_knee, left_ankle]
  - [neck, right_hip]
  - [right_hip, right_knee]
  - [right_knee, right_ankle]
mirror:
  - [left_shoulder, right_shoulder]
  - [left_elbow, right_elbow]
  - [left_wrist, right_wrist]
  - [left_hip, right_hip]
  - [left_knee, right_knee]
  - [left_ankle, right_ankle]
