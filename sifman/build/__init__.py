"""Recipes to images."""
