// An editor adds, replaces and deletes uploads, and sees what became of each.

import { session } from "../session/session.js";
import { card } from "../ui/cards.js";
import { badge, button, iconButton } from "../ui/controls.js";
import { confirmed } from "../ui/dialogs.js";
import { announce, fill, h } from "../ui/dom.js";
import { counted, listed, megabytes } from "../ui/format.js";

const suffixOf = (name) => name.slice(name.lastIndexOf(".")).toLowerCase();
const hasFiles = (event) => event.dataTransfer.types.includes("Files");
const warnOfLeaving = (event) => event.preventDefault();

export class Uploader {
  #library = null;
  #onChange;
  #queue = Promise.resolve();
  #unfinished = 0;
  /** Takes the files that the picker gives. */
  #onPick;

  #picker = h("input", {
    type: "file",
    hidden: true,
    onchange: () => this.#onPick([...this.#picker.files]),
  });
  #rows = h("ul.uploads");
  #clear = button("Clear", () => this.#clearFinished(), { look: "quiet" });
  element = card("Your changes", this.#clear, this.#rows, this.#picker);
  button = button("Add files", () => this.#pick(true, (files) => this.#add(files)), {
    look: "primary",
    symbol: "plus",
  });

  /** `onChange()` reads the list of files again. */
  constructor(onChange) {
    this.#onChange = onChange;
    this.reset();
  }

  reset() {
    this.#library = null;
    this.button.hidden = true;
    this.#clearFinished();
  }

  show(library) {
    this.#library = library;
    this.button.hidden = !this.#mayEdit;
  }

  /** Also for those who may not upload, or the browser would leave the page for the file. */
  takeDropsOn(view) {
    view.addEventListener("dragover", (event) => {
      if (!hasFiles(event)) return;
      event.preventDefault();
      view.classList.toggle("dropping", this.#mayEdit);
    });
    view.addEventListener("dragleave", () => view.classList.remove("dropping"));
    view.addEventListener("drop", (event) => {
      if (!hasFiles(event)) return;
      event.preventDefault();
      view.classList.remove("dropping");
      this.#takeDrop([...event.dataTransfer.items].filter((item) => item.kind === "file"));
    });
  }

  toolsFor(path) {
    if (!this.#mayEdit || !path.startsWith(this.#library.uploads)) return null;
    const name = path.slice(this.#library.uploads.length);
    const replace = () => this.#pick(false, ([file]) => this.#replace(name, file));
    return h(
      "div.tools.unbroken",
      {},
      iconButton("upload", `Replace ${name}`, replace),
      iconButton("trash", `Delete ${name}`, () => this.#delete(name)),
    );
  }

  get #mayEdit() {
    return this.#library?.role === "editor";
  }

  #pick(multiple, onPick) {
    this.#onPick = (files) => files.length && onPick(files);
    Object.assign(this.#picker, { multiple, value: "" }).click();
  }

  #takeDrop(items) {
    const files = items.flatMap((item) => {
      const file = item.getAsFile();
      if (!this.#mayEdit) this.#refuse(file.name, "Only an editor can add files.");
      else if (!item.webkitGetAsEntry()?.isDirectory) return [file];
      else this.#refuse(file.name, "This is a folder. Open it, and drag its files.");
      return [];
    });
    if (files.length) this.#add(files);
  }

  async #add(files) {
    const { documents, uploads } = this.#library;
    const present = new Set(documents.map((file) => file.path));
    const known = files.filter((file) => present.has(uploads + file.name.normalize()));
    if (known.length) {
      const names = listed(known.map((file) => file.name));
      const effect = `These are uploaded already, and their earlier text would be erased: ${names}.`;
      const title = `Replace ${counted(known.length, "file")}?`;
      if (!(await confirmed(title, effect, "Replace", "primary"))) return;
    }
    for (const file of files) this.#upload(file.name, file);
  }

  #replace(name, file) {
    if (suffixOf(file.name) === suffixOf(name)) return this.#upload(name, file);
    return this.#refuse(file.name, `It is another kind of file. Add it, and then delete ${name}.`);
  }

  #upload(name, file) {
    const { largest_upload: largest, documents } = this.#library;
    if (file.size > largest) {
      return this.#refuse(name, `It is over the limit of ${megabytes(largest)}. Split it.`);
    }
    const twin = documents.some(({ path, tokens }) => tokens && path === name.normalize());
    return this.#send(name, "Uploading", { method: "PUT", file }, (reply) => [
      reply.reason ? "warn" : "good",
      reply.replaced ? "Replaced" : "Added",
      reply.tokens ? `It was loaded as ${reply.path}.` : "It was stored, but not yet loaded.",
      reply.reason && `Note: ${reply.reason}.`,
      twin && "A file of this name is also in the folder, and both answer.",
    ]);
  }

  async #delete(name) {
    const effect = `This erases ${name}, and the cached answers. It cannot be undone.`;
    if (!(await confirmed("Delete this file?", effect, "Delete"))) return;
    this.button.focus(); // its row is about to go
    this.#send(name, "Deleting", { method: "DELETE" }, () => [
      "good",
      "Deleted",
      "No answer comes from it any more.",
    ]);
  }

  /** One at a time, as the server loads each before it replies. */
  #send(name, doing, options, outcomeOf) {
    const [tell, tenant] = [this.#row(name), session.tenant];
    const request = async () => {
      if (session.tenant !== tenant) return ["bad", "Not done", "You changed to another tenant."];
      tell("neutral", doing);
      const url = `v1/documents/uploads/${encodeURIComponent(name)}`;
      return session.call(url, options).then(outcomeOf, failureOf);
    };
    tell("neutral", "Waiting");
    this.#unfinished++;
    addEventListener("beforeunload", warnOfLeaving);
    this.#queue = this.#queue.then(request).then((outcome) => {
      tell(...outcome);
      if (--this.#unfinished === 0) removeEventListener("beforeunload", warnOfLeaving);
      this.#onChange();
    });
  }

  #refuse(name, why) {
    this.#row(name)("bad", "Not done", why);
  }

  /** Returns what fills it. A neutral tone stands for work that is not finished. */
  #row(name) {
    const row = this.#rows.appendChild(h("li"));
    this.element.hidden = false;
    this.element.scrollIntoView({ block: "nearest" });
    return (tone, state, ...sentences) => {
      const detail = sentences.filter(Boolean).join(" ");
      const about = h("div", {}, h("bdi", {}, name), h("p.reason", {}, detail));
      fill(row, h("div.spread", {}, about, badge(tone, state)));
      row.toggleAttribute("data-finished", tone !== "neutral");
      if (tone !== "neutral") announce(`${name}: ${state}. ${detail}`);
    };
  }

  #clearFinished() {
    if (document.activeElement === this.#clear) this.element.closest(".view").focus();
    for (const row of this.#rows.querySelectorAll("[data-finished]")) row.remove();
    this.element.hidden = !this.#rows.hasChildNodes();
  }
}

/** Only a refusal says that nothing has changed. */
function failureOf({ status, message }) {
  if (status >= 400 && status < 500) return ["bad", "Not done", message];
  return ["bad", "Not confirmed", message, "The list below shows how things stand."];
}
