"""File, device, logging and seeding utilities."""
