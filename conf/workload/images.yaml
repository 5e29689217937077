# Random text of isl tokens with an image of random pixels. Set its size with load.image_size=1280x720.
api: chat
images: 1  # in each request
requests_per_user: 4
warmups_per_user: 1
