"""Translation: REINFORCE for BLEU, beside a conditional GAM."""
