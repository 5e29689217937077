"""Request sources decide what the load generator sends and when. They know nothing about sockets."""
