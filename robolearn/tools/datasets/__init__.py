"""Experience in and out: LeRobot, Minari and MCAP, and a check of what a run holds."""
