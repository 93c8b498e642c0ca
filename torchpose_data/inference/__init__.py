"""From a network's outputs back to joints, people and boxes in the source image."""
