"""binfeed's speed against baselines, as ratios within one run. docs/performance.md has the results."""
