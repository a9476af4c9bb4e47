"""A plugin to copy from. Keep torch out of this file and of `plugin`, so that listing plugins stays quick."""
