//! What must not compile, and what the compiler says. `TRYBUILD=overwrite cargo test --test ui` rewrites the messages.

#[test]
fn mistakes_do_not_compile() {
    trybuild::TestCases::new().compile_fail("tests/ui/**/*.rs");
}
