"""Programs keep working: the public API is frozen, and a renamed part warns of its successor."""

import sys
from dataclasses import dataclass
from types import ModuleType

import pytest
from support import public_api, reference
from support.public_api import broken, facts_of

import thalweg as tw
from thalweg import cli
from thalweg.deprecation import renamed, renamed_arguments, with_new_flags


def test_every_public_name_signature_and_flag_is_as_promised():
    promised, facts = public_api.frozen(), public_api.present()
    changes = "\n".join(broken(promised, facts))
    assert not changes, f"This breaks programs. To rename, see docs/development.md.\n{changes}"
    added = "\n".join(sorted(facts.keys() - promised.keys()))
    assert not added, f"If these are to be kept for ever, run `make reference`.\n{added}"


@pytest.mark.parametrize("name", tw.__all__)
def test_every_public_name_resolves(name):
    assert getattr(tw, name).__doc__


def test_the_reference_is_current():
    is_current = (reference.DOCS / "reference.md").read_text() == reference.page()
    assert is_current, "Run `make reference`."


def test_what_users_call_is_on_the_page_that_the_reference_gives():
    results = {*public_api.RESULTS, tw.embedding.Features}
    for module in reference.modules():
        for name, value in reference.names_in(module).items():
            page = reference.page_of(name)
            assert value in results or value.__name__ in page.read_text(), f"{name} in {page.name}"


@pytest.mark.parametrize(
    ("changed", "breaks"),
    [
        (lambda a, b=1, *, c=2, d=3: None, False),
        (lambda a, b=1, d=3, *, c=2: None, False),
        (lambda a, b=1: None, True),
        (lambda a, b=1, *, c=3: None, True),
        (lambda a, b=1, *, d=2: None, True),
        (lambda a, *, b=1, c=2: None, True),
        (lambda a, d=3, b=1, *, c=2: None, True),
        (lambda a, b=1, *, c=2, d: None, True),
        (lambda a, /, b=1, *, c=2: None, True),
        (renamed_arguments(a="d")(lambda d, b=1, *, c=2: None), False),
    ],
)
def test_the_freeze_tells_an_addition_from_a_break(changed, breaks):
    promised = facts_of("f", lambda a, b=1, *, c=2: None)
    assert bool(broken(promised, facts_of("f", changed))) == breaks


def test_regenerating_cannot_undo_a_promise(monkeypatch, tmp_path):
    monkeypatch.setattr(public_api, "LISTING", tmp_path / "listing.txt")
    public_api.LISTING.write_text("tw.fit(root): keyword, default 'old'\ntw.gone: module\n")
    public_api.extend_listing()
    assert public_api.frozen()["tw.fit(val)"] == "keyword, default None"
    assert broken(public_api.frozen(), public_api.present()) == [
        "tw.fit(root): was 'keyword, default 'old'', is 'keyword, default 'runs''",
        "tw.gone: was 'module', is 'gone'",
    ]


@pytest.mark.parametrize(("real", "new"), [(tw, "fit"), (tw.amp, "Scaler")])
def test_a_renamed_name_of_a_module_works_and_warns_where_it_is_used(monkeypatch, real, new):
    module = ModuleType("copied")
    vars(module).update(vars(real))
    monkeypatch.setitem(sys.modules, "copied", module)
    renamed("copied", old=new)

    with pytest.warns(DeprecationWarning, match=f"copied.old .* Use copied.{new} ") as caught:
        from copied import old

    assert old is getattr(real, new)
    assert {warning.filename for warning in caught} == {__file__}
    assert not hasattr(module, "other")
    assert not broken(facts_of("tw.old", old), facts_of("tw", module))


def test_renamed_members_and_arguments_of_a_class_work_and_keep_the_promise():
    @dataclass
    class Before:
        rate: float = 0.1

        def twice(self):
            return 2 * self.rate

    @renamed_arguments(rate="lr")
    @dataclass
    class After:
        lr: float = 0.1

        def doubled(self):
            return 2 * self.lr

    assert broken(facts_of("C", Before), facts_of("C", After))
    renamed(After, rate="lr", twice="doubled")
    assert not broken(facts_of("C", Before), facts_of("C", After))

    with pytest.warns(DeprecationWarning, match=r"After\(rate=\) .* Use lr= ") as caught:
        settings = After(rate=0.5)
    assert (settings, caught[0].filename) == (After(lr=0.5), __file__)
    with pytest.warns(DeprecationWarning, match="After.rate .* Use After.lr "):
        settings.rate += 1
    with pytest.warns(DeprecationWarning, match="Use After.doubled "):
        assert settings.twice() == 3
    with pytest.raises(TypeError, match="Give only lr="):
        After(rate=1, lr=2)


@pytest.mark.parametrize("words", [["--folder", "absent"], ["--folder=absent"]])
def test_a_renamed_flag_works_with_a_notice(monkeypatch, capsys, words):
    monkeypatch.setitem(cli.RENAMED, "verify", {"--folder": "--root"})
    monkeypatch.setattr(sys, "argv", ["thalweg", "verify", *words])
    with pytest.raises(SystemExit, match="1"):
        cli.main()

    notice, refusal = capsys.readouterr().err.splitlines()
    assert notice == "thalweg: --folder is deprecated. Use --root instead."
    assert "absent" in refusal
    assert public_api.present()["thalweg verify --folder"] == "value, default 'runs'"


@pytest.mark.parametrize("words", [[], ["b", "--old"], ["a", "--older"], ["a", "--", "--old"]])
def test_other_words_are_not_taken_for_a_renamed_flag(capsys, words):
    assert with_new_flags(words, {"a": {"--old": "--new"}}) == words
    assert not capsys.readouterr().err
