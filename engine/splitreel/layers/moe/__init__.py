"""The one sparse layer: route, dispatch, experts, combine."""
