"""Questions over a real mixed corpus, and the search engines that are asked them."""
