"""From a GemmProblem to a Plan: the cost model's selection, overridden by tuning results and bans."""
