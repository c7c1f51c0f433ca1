//! Compiling a grammar for one vocabulary.

use std::fmt::Display;
use std::sync::Arc;

use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::TokEnv;
use llguidance::{Matcher, ParserFactory};

use super::{Constraint, Tokens};
use crate::{Error, Result, ensure};

/// The most bytes in a grammar's source.
const LARGEST_SOURCE: usize = 256 << 10;
/// Compiling recurses once for each rule or `$ref` in a chain. This much stack holds the longest that a source can have.
const STACK_BYTES: usize = 256 << 20;

pub struct Compiler(ParserFactory);

impl Compiler {
    pub fn new(tokens: Tokens) -> Result<Self> {
        let mut factory = ParserFactory::new_simple(&(Arc::new(tokens) as TokEnv)).map_err(unusable)?;
        // Verbose errors quote the answer so far.
        factory.quiet().limits_mut().verbose_errors = false;
        Ok(Self(factory))
    }

    /// `source` is the JSON of llguidance's `TopLevelGrammar`: a list of Lark grammars and JSON schemas.
    pub fn compile(&self, source: &str) -> Result<Constraint> {
        let bytes = source.len();
        ensure!(
            bytes <= LARGEST_SOURCE,
            Invalid,
            "the schema or grammar has {bytes} bytes, and the limit is {LARGEST_SOURCE}; shorten it"
        );
        let compile = || -> Result<Matcher> {
            let grammar: TopLevelGrammar = serde_json::from_str(source).map_err(unusable)?;
            Ok(Matcher::new(Ok(self.0.create_parser(grammar).map_err(unusable)?)))
        };
        let matcher = std::thread::scope(|scope| {
            let thread = std::thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, compile);
            let explain = |e| Error::Device(format!("cannot start a thread for the grammar ({e}); run fewer threads"));
            thread.map_err(explain)?.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        });
        Constraint::new(matcher?)
    }
}

pub(super) fn unusable(error: impl Display) -> Error {
    let reason = format!("{error:#}").replace("\n<non-verbose/>", "");
    Error::Invalid(format!("the schema or grammar cannot be enforced; correct or simplify it: {reason:.1000}"))
}
