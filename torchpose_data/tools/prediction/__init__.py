"""Running a trained network over images or a video, and writing its predictions."""
