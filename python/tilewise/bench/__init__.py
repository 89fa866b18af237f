"""What `tilewise bench` measures, and how."""
