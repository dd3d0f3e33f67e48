"""PersonRank (Li, Li, Zheng, FG 2018): a graph for each cue, ranked as PageRank ranks pages."""
