"""Recipes and inventories: from YAML to typed, frozen values."""
