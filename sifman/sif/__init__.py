"""Turning an image's layers into a SIF file, and reading images. Nothing here uses the network or a store.

Each layer becomes a layer segment: a self-contained series of squashfs blocks, which can be copied to any offset in
any SIF. A listing says where each file of the layer lies in its segment. A conversion, which `convert` leads, has
these steps:

    layer_stream, tar     a download becomes a stream of tar entries
    segments, listing     the entries become a segment and its listing
    layers, writer        several layers are packed at a time, each into its place in the SIF
    borrowing             a segment that another SIF has is copied from there, and checked against its `segment_sums`
    tree                  the listings are merged into one tree of files
    squashfs, assembly    the tree becomes the file system's tables, and the SIF gets its header

`derive` writes a built image with the same parts, and `package_layer` a project's packages. A Dockerfile's steps work
on a `stack` of segments and its `working_copy`. `reader` and `identity` look into an image that exists.
"""
