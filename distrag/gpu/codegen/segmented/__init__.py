"""Takes the sorts and folds of long lists out of a kernel, for cuda.compute's segmented algorithms to do first."""
