"""`megattn doctor`: what is installed, what is wrong with it, and a test on the device present."""
