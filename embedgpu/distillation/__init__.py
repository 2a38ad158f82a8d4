"""Making a static model whose vectors match those of a teacher."""
