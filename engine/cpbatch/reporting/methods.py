"""The reference list, and the parts of the methods paragraph that all experiments share."""

from cpbatch.formatting import format_cohort_size, join_with_and
from cpbatch.settings import Settings
from cpbatch.storage.tables import ResultTables

_SCHUETT_2016 = (
    "Schütt, H. H., Harmeling, S., Macke, J. H., & Wichmann, F. A. (2016). Painfree and accurate Bayesian estimation "
    "of psychometric functions for (potentially) overdispersed data. Vision Research, 122, 105–123."
)
# Keyed by the citation as it appears in a methods paragraph.
_REFERENCES = {
    "Algina, Keselman & Penfield 2005": (
        "Algina, J., Keselman, H. J., & Penfield, R. D. (2005). An alternative to Cohen's standardized mean "
        "difference effect size: A robust parameter and confidence interval in the two independent groups case. "
        "Psychological Methods, 10, 317–328."
    ),
    "Bell & McCaffrey 2002": (
        "Bell, R. M., & McCaffrey, D. F. (2002). Bias reduction in standard errors for linear regression with "
        "multi-stage samples. Survey Methodology, 28, 169–181."
    ),
    "Besag & Clifford, 1991": (
        "Besag, J., & Clifford, P. (1991). Sequential Monte Carlo p-values. Biometrika, 78(2), 301–304."
    ),
    "Boersma & Chládková": (
        "Boersma, P., & Chládková, K. (2010). Detecting categorical perception in continuous discrimination data. In "
        "Proceedings of Interspeech 2010, Makuhari, Japan. "
        "https://www.isca-archive.org/interspeech_2010/boersma10_interspeech.html"
    ),
    "Brunner, Dette & Munk 1997": (
        "Brunner, E., Dette, H., & Munk, A. (1997). Box-type approximations in nonparametric factorial designs. "
        "Journal of the American Statistical Association, 92, 1494–1502."
    ),
    "Chodroff & Wilson (2017)": (
        "Chodroff, E., & Wilson, C. (2017). Structure in talker-specific phonetic realization: Covariation of stop "
        "consonant VOT in American English. Journal of Phonetics, 61, 30–47."
    ),
    "Chodroff, Golden & Wilson": (
        "Chodroff, E., Golden, A., & Wilson, C. (n.d.). An empirical and computational study of generalized "
        "adaptation to natural talker-specific VOT [Poster]. Johns Hopkins University."
    ),
    "Cohen 1988": "Cohen, J. (1988). Statistical power analysis for the behavioral sciences (2nd ed.). Erlbaum.",
    "Fieller 1954": (
        "Fieller, E. C. (1954). Some problems in interval estimation. Journal of the Royal Statistical Society B, "
        "16, 175–185."
    ),
    "Gross & Vitells, 2010": (
        "Gross, E., & Vitells, O. (2010). Trial factors for the look elsewhere effect in high energy physics. "
        "European Physical Journal C, 70, 525–530."
    ),
    "Hedges 1981": (
        "Hedges, L. V. (1981). Distribution theory for Glass's estimator of effect size and related estimators. "
        "Journal of Educational Statistics, 6, 107–128."
    ),
    "Holm 1979": (
        "Holm, S. (1979). A simple sequentially rejective multiple test procedure. Scandinavian Journal of "
        "Statistics, 6, 65–70."
    ),
    "Lancaster 1961": (
        "Lancaster, H. O. (1961). Significance tests in discrete distributions. Journal of the American Statistical "
        "Association, 56, 223–234."
    ),
    "Lenartowicz": "Lenartowicz, P. (n.d.). glmm [Computer software]. https://github.com/pawlenartowicz/glmm",
    "Liberman, Harris, Hoffman & Griffith 1957": (
        "Liberman, A. M., Harris, K. S., Hoffman, H. S., & Griffith, B. C. (1957). The discrimination of speech "
        "sounds within and across phoneme boundaries. Journal of Experimental Psychology, 54, 358–368."
    ),
    "MacKinnon & White 1985": (
        "MacKinnon, J. G., & White, H. (1985). Some heteroskedasticity-consistent covariance matrix estimators with "
        "improved finite sample properties. Journal of Econometrics, 29, 305–325."
    ),
    "Macmillan & Creelman 2005": (
        "Macmillan, N. A., & Creelman, C. D. (2005). Detection theory: A user's guide (2nd ed.). Erlbaum."
    ),
    "Mundlak 1978": (
        "Mundlak, Y. (1978). On the pooling of time series and cross section data. Econometrica, 46, 69–85."
    ),
    "Protassov et al., 2002": (
        "Protassov, R., van Dyk, D. A., Connors, A., Kashyap, V. L., & Siemiginowska, A. (2002). Statistics, handle "
        "with care: Detecting multiple model components with the likelihood ratio test. The Astrophysical Journal, "
        "571, 545–559."
    ),
    "Schwarz, 1978": (
        "Schwarz, G. (1978). Estimating the dimension of a model. The Annals of Statistics, 6(2), 461–464."
    ),
    "Schütt et al. (2016)": _SCHUETT_2016,
    "Schütt, Harmeling, Macke & Wichmann 2016": _SCHUETT_2016,
    "Welch 1947": (
        "Welch, B. L. (1947). The generalization of “Student's” problem when several different population variances "
        "are involved. Biometrika, 34, 28–35."
    ),
    "Wickens, 2001": "Wickens, T. D. (2001). Elementary signal detection theory. Oxford University Press.",
    "Wilcoxon, 1945": (
        "Wilcoxon, F. (1945). Individual comparisons by ranking methods. Biometrics Bulletin, 1(6), 80–83."
    ),
    "Yuen 1974": (
        "Yuen, K. K. (1974). The two-sample trimmed t for unequal population variances. Biometrika, 61, 165–170."
    ),
}


def list_references(methods: str) -> list[str]:
    """Return the sorted references for the citations in the paragraph `methods`."""
    return sorted({reference for citation, reference in _REFERENCES.items() if citation in methods})


def format_grouping(settings: Settings) -> str:
    """Return the clause that names the columns of `settings.by`, or an empty string if there are none."""
    return f", separately for each {join_with_and(settings.by)}" if settings.by else ""


def format_methods_opening(result: ResultTables, authors: str) -> str:
    """Return the first sentence of the methods paragraph of `result`, citing `authors`."""
    metadata = result.record
    return (
        f"The answers of {format_cohort_size(result.listeners)} were analysed with cpbatch {metadata.cpbatch_version} "
        f"(seed {metadata.settings.seed}), following {authors}{format_grouping(metadata.settings)}."
    )
