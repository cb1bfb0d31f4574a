"""What the engines that save slots to files share: the routes, the probe and the weights."""
