# Prints the seconds that lme4 takes to fit one regression for each value of `fit`. Arguments: a CSV file, core count.
arguments <- commandArgs(trailingOnly = TRUE)
suppressMessages(library(lme4))
responses <- read.csv(arguments[1], colClasses = c(listener = "factor", word = "factor"))
datasets <- split(responses, responses$fit)
fit_regression <- function(dataset) {
  formula <- first ~ 1 + condition * vot + (1 + vot | listener)
  if (all(dataset$word != "") && length(unique(dataset$word)) > 1) formula <- update(formula, . ~ . + (1 | word))
  logLik(suppressMessages(suppressWarnings(glmer(formula, dataset, binomial))))
}
invisible(fit_regression(datasets[[which.min(sapply(datasets, nrow))]])) # Untimed warm-up that loads lme4's methods.
core_count <- if (.Platform$OS.type == "windows") 1 else as.integer(arguments[2])
largest_first <- datasets[order(-sapply(datasets, nrow))]
seconds <- system.time(
  log_likelihoods <- parallel::mclapply(largest_first, fit_regression, mc.cores = core_count)
)[["elapsed"]]
stopifnot(all(sapply(log_likelihoods, is.numeric)))
cat(seconds)
