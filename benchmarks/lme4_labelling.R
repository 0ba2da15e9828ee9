# Prints the seconds that lme4 takes to fit the conventional labelling regression to the trials in a CSV file.
suppressMessages(library(lme4))
trials <- read.csv(commandArgs(trailingOnly = TRUE)[1], colClasses = c(listener = "factor", group = "factor"))
fit_regression <- function(dataset) {
  formula <- response ~ position * group + (1 + position | listener)
  coef(summary(suppressMessages(suppressWarnings(glmer(formula, dataset, binomial)))))
}
# An untimed warm-up loads lme4's methods.
invisible(summary(glmer(cbind(incidence, size - incidence) ~ period + (1 | herd), cbpp, binomial)))
cat(system.time(fit_regression(trials))[["elapsed"]])
