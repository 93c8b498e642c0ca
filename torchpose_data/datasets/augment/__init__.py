"""The `augment` setting: changes to pixels that leave every joint in place."""
