// The side area: the latest finding with its panels, or the answer to a command.
import { NotebookPanel } from "@jupyterlab/notebook";
import { OutputArea, OutputAreaModel } from "@jupyterlab/outputarea";
import { Panel } from "@lumino/widgets";

import { graphIcon } from "./icon";
import { findingsOf } from "./notebooks";

const WIDGET_VIEW = "application/vnd.jupyter.widget-view+json";
const NO_FINDING = {
  output_type: "display_data",
  data: { "text/plain": "No finding yet. The latest one will show here." },
  metadata: {},
};

export class SideArea extends Panel {
  notebook: NotebookPanel | null = null;
  private area: OutputArea | null = null;
  /** The outputs that were last copied, so that only a new finding replaces what is shown. */
  private copied: unknown[] = [];

  constructor() {
    super();
    this.id = "workbench-side";
    this.addClass("workbench-side");
    this.title.icon = graphIcon;
    this.title.caption = "Autograd workbench";
  }

  follow(notebook: NotebookPanel | null): void {
    if (notebook === this.notebook) return;
    this.notebook?.model?.contentChanged.disconnect(this.copyLatest);
    this.notebook = notebook;
    notebook?.model?.contentChanged.connect(this.copyLatest);
    this.renew()?.model.add(NO_FINDING);
    this.copied = [];
    this.copyLatest();
  }

  /** True if the code ran with no error. It leaves no mark on the notebook or its history. */
  async run(code: string): Promise<boolean> {
    const area = this.renew();
    const kernel = this.notebook?.sessionContext.session?.kernel;
    if (!area || !kernel) return false;
    area.future = kernel.requestExecute({ code, silent: true, stop_on_error: false }, false);
    const reply = await area.future.done.catch(() => null);
    return reply?.content.status === "ok";
  }

  private readonly copyLatest = (): void => {
    const latest = this.notebook && findingsOf(this.notebook).at(-1);
    if (!latest) return;
    const { cell, index } = latest;
    const next = index + 1 < cell.outputs.length ? cell.outputs.get(index + 1) : null;
    const outputs = [cell.outputs.get(index), ...(next?.data[WIDGET_VIEW] ? [next] : [])];
    if (outputs.every((output) => this.copied.includes(output))) return;
    this.copied = outputs;
    this.renew(cell.trusted)?.model.fromJSON(outputs.map((output) => output.toJSON()));
  };

  /** Each notebook has renderers of its own, which know its kernel's widgets. */
  private renew(trusted = true): OutputArea | null {
    this.area?.dispose();
    this.area = null;
    if (this.notebook) {
      const model = new OutputAreaModel({ trusted });
      this.area = new OutputArea({ model, rendermime: this.notebook.content.rendermime });
      this.addWidget(this.area);
    }
    return this.area;
  }
}
