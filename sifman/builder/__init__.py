"""Building images from recipes. `build` leads a build from start to end, and `recipes` lists the kinds of recipe."""
