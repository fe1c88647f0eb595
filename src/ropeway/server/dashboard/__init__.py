"""`/dashboard`: a live view of the batch."""
