"""What a robot is to do: its rewards, the ends of its episodes and its resets."""
