"""Cameras through OpenCV, for any robot."""
