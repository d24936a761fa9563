"""What a node has, what an image requires, and the pure function that compares the two.

All that differs between NVIDIA and AMD is in the packages of those names, behind the interface in `vendor`.
"""
