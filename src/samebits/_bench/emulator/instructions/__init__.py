"""Executes PTX's instructions, a family to a module. Importing one fills the table in `wave`."""
