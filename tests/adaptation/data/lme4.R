# Writes lme4.csv: lme4's fits to the simulated cohorts beside this file. Run it in this directory: Rscript lme4.R
suppressMessages(library(lme4))
rows <- list()
for (file in Sys.glob("cohort-*.csv.gz")) {
  trials <- read.csv(file)
  trials <- trials[order(trials$listener, trials$trial), ]
  exposure <- trials$phase == "exposure"
  trials$block <- ave(exposure, trials$listener, FUN = function(e) cumsum(e & !c(FALSE, head(e, -1))))
  tests <- trials[!exposure, ]
  tests$first <- as.integer(tests$response == 1)
  tests$condition <- ifelse(tests$condition == "long", 1, -1)
  for (stop in c("p", "k")) for (blocks in c("all", "first")) for (predictor in c("ratio", "difference")) {
    set <- tests[tests$stop == stop & (blocks == "all" | tests$block == 1), ]
    # lme4 warns about a predictor in ms, so the difference is fitted in tenths of a second and converted back.
    set$vot <- if (predictor == "ratio") log(set$vot1 / set$vot2) else (set$vot1 - set$vot2) / 100
    unit <- if (predictor == "ratio") 1 else c(1, 1, 100, 100)
    fit <- suppressMessages(glmer(
      first ~ 1 + condition * vot + (1 + vot | listener) + (1 | word), set, binomial,
      control = glmerControl(optimizer = "bobyqa")
    ))
    terms <- coef(summary(fit))
    sds <- lapply(VarCorr(fit), attr, "stddev")
    rows[[length(rows) + 1]] <- data.frame(
      cohort = sub("cohort-(.*).csv.gz", "\\1", file), test_stop = stop, blocks, predictor,
      term = c("intercept", "condition", "vot", "condition:vot"),
      estimate = signif(terms[, 1] / unit, 7), se = signif(terms[, 2] / unit, 7),
      log_likelihood = round(as.numeric(logLik(fit)), 5), bic = round(BIC(fit), 5), singular = isSingular(fit),
      listener_sd = round(sds$listener[[1]], 5), word_sd = round(sds$word[[1]], 5)
    )
  }
}
write.csv(do.call(rbind, rows), "lme4.csv", row.names = FALSE, quote = FALSE)
