"""One function of the search per file. A pass proposes candidates; `Search` judges them."""
