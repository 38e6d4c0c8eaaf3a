"""What is fitted after training: a temperature, a chance of being right, and a threshold on it."""
