# A token crosses the network once for each node that needs it, and fans out inside the node.
dispatcher: hierarchical
