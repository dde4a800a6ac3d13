// Going to a place in its cell or its file, and rewriting it there.
import { Notification } from "@jupyterlab/apputils";
import { CodeEditor } from "@jupyterlab/codeeditor";
import { PathExt } from "@jupyterlab/coreutils";
import { IDocumentManager } from "@jupyterlab/docmanager";
import { FileEditor } from "@jupyterlab/fileeditor";
import { NotebookPanel } from "@jupyterlab/notebook";

import { cellOf } from "./notebooks";
import { Fix, Place } from "./records";

/** Where a click came from. */
export interface Origin {
  notebook: NotebookPanel | null;
  folder: string;
}

export function warn(message: string): void {
  Notification.warning(message, { autoClose: 6000 });
}

export class Places {
  constructor(
    private readonly documents: IDocumentManager,
    private readonly activate: (id: string) => void,
  ) {}

  async goTo(place: Place, origin: Origin): Promise<void> {
    const editor = await this.editorOf(place, origin);
    if (!editor) return;
    const line = lineOf(editor, place.line - 1, place.text);
    if (line === null) warn(`${nameOf(place)} has changed since it ran.`);
    reveal(editor, line ?? Math.min(place.line, editor.lineCount) - 1);
  }

  async apply({ place, before, after }: Fix, origin: Origin): Promise<void> {
    const editor = await this.editorOf(place, origin);
    if (!editor) return;
    const line = lineOf(editor, place.line - 1, before);
    if (line === null) return warn(`Not applied: ${nameOf(place)} has changed since it ran.`);
    if (editor.getOption("readOnly")) return warn(`Not applied: ${place.label} is read-only.`);
    const start = editor.getOffsetAt({ line, column: 0 });
    const text = editor.model.sharedModel;
    // Or the undo history would join it to whatever is typed just before or after.
    const { undoManager } = text as { undoManager?: { stopCapturing(): void } | null };
    undoManager?.stopCapturing();
    text.updateSource(start, start + before.length, after);
    undoManager?.stopCapturing();
    reveal(editor, line);
  }

  private async editorOf(place: Place, origin: Origin): Promise<CodeEditor.IEditor | null> {
    const editor = await (place.cell
      ? this.cellEditor(place, origin.notebook)
      : this.fileEditor(place, origin.folder));
    if (!editor) {
      const why = place.cell ? "is not in this notebook" : "is not among Jupyter's files";
      warn(`${place.label}, as it ran, ${why}.`);
    }
    return editor;
  }

  private async cellEditor(place: Place, panel: NotebookPanel | null) {
    const model = panel && cellOf(panel, place);
    const cell = panel?.content.widgets.find((widget) => widget.model === model);
    if (!panel || !cell) return null;
    this.activate(panel.id);
    panel.content.deselectAll();
    panel.content.activeCellIndex = panel.content.widgets.indexOf(cell);
    cell.inputHidden = false;
    await panel.content.scrollToCell(cell);
    await cell.ready;
    panel.content.mode = "edit";
    return cell.editor;
  }

  /** The kernel's path may be another machine's, so its endings are tried, longest first. */
  private async fileEditor(place: Place, folder: string) {
    const parts = String(place.file).split(/[/\\]/).filter(Boolean);
    const endings = parts.map((_, from) => parts.slice(from).join("/"));
    const paths = new Set(endings.flatMap((ending) => [ending, PathExt.join(folder, ending)]));
    for (const path of place.file ? paths : []) {
      if (await this.holds(path, place.text)) {
        const widget = this.documents.openOrReveal(path, "Editor");
        await widget?.context.ready;
        await widget?.revealed;
        return (widget?.content as FileEditor | undefined)?.editor ?? null;
      }
    }
    return null;
  }

  private async holds(path: string, text: string): Promise<boolean> {
    try {
      const file = await this.documents.services.contents.get(path, {
        content: true,
        type: "file",
        format: "text",
      });
      return String(file.content).includes(text);
    } catch {
      return false;
    }
  }
}

function nameOf(place: Place): string {
  return `${place.label}:${place.line}`;
}

/** Where some whole lines start: where they were, or else at the one place that has them. */
function lineOf(editor: CodeEditor.IEditor, was: number, text: string): number | null {
  const lines = editor.model.sharedModel.getSource().split("\n");
  const wanted = text.split("\n");
  const starts = [...lines.keys()].filter((at) => wanted.every((own, i) => lines[at + i] === own));
  return starts.includes(was) ? was : starts.length === 1 ? starts[0]! : null;
}

function reveal(editor: CodeEditor.IEditor, line: number): void {
  const position = { line, column: Math.max(editor.getLine(line)?.search(/\S/) ?? 0, 0) };
  editor.setCursorPosition(position);
  editor.revealPosition(position);
  editor.focus();
}
