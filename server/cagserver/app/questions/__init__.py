"""What people asked and how they rated it: the recording, and the gaps that it shows."""
