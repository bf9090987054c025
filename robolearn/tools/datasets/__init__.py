"""Dataset import and export: LeRobot, Minari and MCAP. Start reading at `exchange.py`."""
