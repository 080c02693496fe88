"""The vote, the other label-free rewards, and the PRM and critic scorers. Nothing here can see an answer key."""
