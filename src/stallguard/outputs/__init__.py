"""What people read, and the ways it reaches them."""
