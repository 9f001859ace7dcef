"""Links, routes and the sharing of bandwidth."""
