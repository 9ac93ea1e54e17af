"""`bench`: speed and quality, measured as a user sees them."""
