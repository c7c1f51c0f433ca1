//! `dspark._core.GrammarCompiler` and `Grammar`, which `dspark._generation.grammars` wraps.

use dspark_core::grammar::{Compiler, Constraint, Tokens};
use pyo3::prelude::*;

use crate::errors::{Result, call_back};

/// Compiles grammars for one vocabulary. It is internal.
#[pyclass(name = "GrammarCompiler", module = "dspark._core", frozen)]
pub struct PyGrammarCompiler(Compiler);

/// A compiled grammar, of which each request gets a copy. It is internal.
#[pyclass(name = "Grammar", module = "dspark._core", frozen)]
pub struct PyGrammar(pub Constraint);

#[pymethods]
impl PyGrammarCompiler {
    /// `encode(text)` returns the token ids of a piece from the middle of a text.
    #[new]
    fn new(
        py: Python,
        pieces: Vec<Vec<u8>>,
        control_tokens: Vec<u32>,
        end_tokens: Vec<u32>,
        vocab_size: usize,
        encode: Py<PyAny>,
    ) -> Result<Self> {
        let encode = Box::new(move |text: &str| call_back(|py| Ok(encode.bind(py).call1((text,))?.extract()?)));
        let build = || Compiler::new(Tokens::new(pieces, &control_tokens, &end_tokens, vocab_size, encode));
        Ok(Self(py.detach(build)?))
    }

    fn compile(&self, py: Python, source: &str) -> Result<PyGrammar> {
        Ok(PyGrammar(py.detach(|| self.0.compile(source))?))
    }
}
