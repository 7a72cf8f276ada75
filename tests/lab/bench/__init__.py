"""`make bench`: what the product costs beyond a hand-written `docker run`."""
