//! The macro and the registry each know which options can reject a call, and must agree.

use resilience::testing::isolate;
use resilience::{Config, Registry, resilient};
use tests::Outcome;

/// For each word of the vocabulary: a function that has it alone, and a line of a file that has it too.
macro_rules! cases {
    ($($word:ident: [$($attribute:tt)*], $line:literal;)*) => {
        $(
            #[resilient($($attribute)*)]
            async fn $word() -> Outcome {
                Ok(())
            }
        )*
        pub const CASES: &[(&str, &str)] = &[$((stringify!($word), $line)),*];
    };
}

#[expect(dead_code, reason = "only the registry looks at these")]
mod functions {
    use super::*;

    cases! {
        timeout: [timeout = "1s"], "timeout = '1s'";
        deadline: [deadline = "1s"], "deadline = '1s'";
        patience: [patience = "1s"], "patience = '1s'";
        max_keys: [max_keys = 5], "max_keys = 5";
        extends: [extends = "rejecting.parent"], "extends = 'rejecting.parent'";
        circuit: [circuit], "circuit = true";
        retry: [retry], "retry = true";
        bulkhead: [bulkhead], "bulkhead = true";
        rate_limit: [rate_limit(rate = 1)], "rate_limit.rate = 1";
        hedge: [hedge(after = "1s")], "hedge.after = '1s'";
        stream: [stream(idle = "1s")], "stream = { first_item = '1s', idle = '1s' }";
        http: [http(replay_limit = 5)], "http.replay_limit = 5";
        chaos: [chaos(error_ratio = 0.5)], "chaos.error_ratio = 0.5";
    }

    #[resilient(policy = "rejecting.parent", max_keys = 5)]
    async fn parent() -> Outcome {
        Ok(())
    }
}

/// Whether the registry refuses the line because the function cannot return a rejection.
fn needs_a_rejection(registry: &Registry, function: &str, line: &str) -> bool {
    let config = Config::from_toml(&format!("[policies.{function:?}]\n{line}")).unwrap();
    registry.apply(config).is_err_and(|error| error.to_string().contains("cannot return a `Rejection`"))
}

#[tokio::test]
async fn the_macro_and_the_registry_agree_on_what_can_reject() {
    let isolation = isolate();
    let registry = isolation.registry();
    let path = |function: &str| format!("{}::functions::{function}", module_path!());
    let mut rejecting = Vec::new();
    for (word, line) in functions::CASES {
        let for_the_macro = !needs_a_rejection(registry, &path(word), "bulkhead = true");
        let for_the_registry = needs_a_rejection(registry, &path("max_keys"), line);
        assert_eq!(for_the_macro, for_the_registry, "{word}");
        rejecting.extend(for_the_macro.then_some(*word));
    }
    assert_eq!(rejecting, ["timeout", "deadline", "extends", "circuit", "bulkhead", "rate_limit", "chaos"]);
}

#[test]
fn every_word_has_a_case() {
    let schema: serde_json::Value = serde_json::from_str(&Config::json_schema()).unwrap();
    let words = schema["properties"]["policies"]["additionalProperties"]["properties"].as_object().unwrap();
    let mut cases: Vec<&str> = functions::CASES.iter().map(|(word, _)| *word).collect();
    let mut words: Vec<&str> = words.keys().map(String::as_str).collect();
    cases.sort_unstable();
    words.sort_unstable();
    assert_eq!(cases, words);
}
