"""The checkpoint format, and the migration of earlier formats."""
