"""What people would use instead. Each is tuned on `train`, and pays the recorded charges."""
