"""What a fit returns: HyperPosterior, then TaskPosterior, then Prediction."""
