// Changes to the cluster: asking first, and saying how it went.
import { draw, h } from "../lib/dom.js";
import { button, form, notice, prose, row } from "./basics.js";

export function toast(text, tone = "good") {
  const element = h("div.notice", { class: tone }, prose(text));
  document.getElementById("toasts").append(element);
  setTimeout(() => element.remove(), tone === "good" ? 4000 : 12_000);
}

/** A button for a change that is easy to undo. */
export function action(page, label, done, work) {
  return button(label, async () => {
    try {
      await work();
      toast(done);
      page.refresh();
    } catch (error) {
      toast(error.message, "bad");
    }
  });
}

/**
 * A button that asks `question` first. `details()` makes the dialog's text and fields, and `work` gets their values.
 * A refusal shows in the dialog, which stays open.
 */
export function confirmed(page, label, { question, details, done, work, kind = "danger" }) {
  return button(label, () => ask(page, { label, question, details, done, work, kind }), kind);
}

function ask(page, { label, question, details, done, work, kind }) {
  const problem = h("div");
  const yes = h("button", { class: kind === "danger" ? "danger solid" : "primary" }, label);
  const submit = async (values) => {
    yes.disabled = true;
    try {
      await work(values);
      dialog.close();
      toast(done);
      page.refresh();
    } catch (error) {
      draw(problem, notice("bad", prose(error.message)));
      yes.disabled = false;
    }
  };
  const choices = row(
    button("Cancel", () => dialog.close()),
    yes,
  );
  const dialog = h("dialog", { "aria-label": question }, form(submit, h("h2", question), details(), problem, choices));
  dialog.addEventListener("close", () => dialog.remove());
  page.signal.addEventListener("abort", () => dialog.close());
  document.body.append(dialog);
  dialog.showModal();
  dialog.querySelector("input[type=number]")?.select(); // Or a typed 5 would turn 60 into 560.
}
